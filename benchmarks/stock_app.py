"""The CartPole preset as a stock SB3 script under Hydra."""

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=LinearSchedule(1e-3, 0, 1),
        clip_range=LinearSchedule(0.2, 0, 1),
        seed=config.seed,
        device="cpu",
    )
    model.learn(100_000).save(f"{HydraConfig.get().runtime.output_dir}/model.zip")


if __name__ == "__main__":
    main()
