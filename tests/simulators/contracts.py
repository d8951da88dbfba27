"""What Berth relies on in each simulator. The real ones and their doubles pass the same tests.

A subclass has an `env` fixture: the simulator as its user's function returns it.
"""

import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from berth.simulators.vector import adapted, is_plain_gymnasium


def adapter(env):
    assert not is_plain_gymnasium(env)
    return adapted(env, getattr(env, "num_envs", 4), None)


def idle(simulator):
    return torch.zeros(simulator.num_envs, *simulator.action_space.shape)


def until_the_limit(step):
    """The results of `step()`, up to one in which an episode is cut short."""
    results = [step()]
    while not results[-1][3].any():
        assert len(results) < 200
        results.append(step())
    return results


class AnySimulator:
    gives_last = False

    def test_a_time_limit_is_no_failure_and_metrics_are_logged(self, env):
        simulator = adapter(env)
        simulator.reset(1)
        *_, last = until_the_limit(lambda: simulator.step(idle(simulator)))
        assert last.dones[last.timeouts].all()
        assert (last.final_observations is not None) == self.gives_last
        assert (last.rewards.shape, last.rewards.dtype) == ((simulator.num_envs,), torch.float32)
        logs = simulator.take_logs()
        assert logs and all(type(value) is float for value in logs.values())
        assert simulator.take_logs() == {}

    def test_a_reset_starts_whole_episodes(self, env):
        simulator = adapter(env)
        lengths = []
        for _ in range(2):
            simulator.reset(1)
            lengths.append(len(until_the_limit(lambda: simulator.step(idle(simulator)))))
            simulator.step(idle(simulator))
        assert lengths[0] == lengths[1] > 1


class WithTerrain(AnySimulator):
    """mjlab and Isaac Lab."""

    def test_it_gives_groups_and_a_log_and_counts_its_steps(self, env):
        before = env.common_step_counter
        observations, _, _, _, extras = env.step(idle(adapter(env)))
        assert "critic" in observations and "log" in extras
        assert env.common_step_counter == before + 1

    def test_terrains_come_in_blocks(self, env):
        kinds = env.scene.terrain.terrain_types.tolist()
        assert kinds == sorted(kinds) and kinds[0] < kinds[-1]

    def test_its_own_early_reset_moves_robots_and_berths_does_not(self, env):
        simulator, terrain = adapter(env), env.scene.terrain
        self.put_on_level(terrain, 2)
        simulator.reset(1)
        simulator.step(idle(simulator))
        simulator.reset(2)
        assert (terrain.terrain_levels == 2).all()
        simulator.step(idle(simulator))
        env.reset()
        assert (terrain.terrain_levels < 2).any()

    def test_a_restored_curriculum_outlasts_a_reset_and_shortened_episodes(self, env):
        simulator, terrain = adapter(env), env.scene.terrain
        self.put_on_level(terrain, 2)
        env.common_step_counter = 500
        saved, origins = simulator.state_dict(), terrain.env_origins.clone()
        self.put_on_level(terrain, 0)
        env.common_step_counter = 0
        simulator.load_state_dict(saved)
        simulator.curriculum.keep_through_next_reset()
        simulator.reset(1)
        assert terrain.env_origins.equal(origins) and env.common_step_counter == 500
        simulator.randomise_ages()
        env.episode_length_buf[:] = env.max_episode_length - 2
        until_the_limit(lambda: simulator.step(idle(simulator)))
        assert (terrain.terrain_levels == 2).all()
        env.episode_length_buf[:] = env.max_episode_length - 2
        until_the_limit(lambda: simulator.step(idle(simulator)))
        assert (terrain.terrain_levels < 2).any()

    @staticmethod
    def put_on_level(terrain, level):
        terrain.terrain_levels[:] = level
        terrain.env_origins[:] = terrain.terrain_origins[level, terrain.terrain_types]


class ManiSkills(AnySimulator):
    gives_last = True

    def test_it_calls_itself_gymnasiums_and_has_its_own_keys(self, env):
        assert isinstance(env, VectorEnv) and env.auto_reset
        assert env.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
        actions = idle(adapter(env))
        infos = [result[4] for result in until_the_limit(lambda: env.step(actions))]
        assert {"success", "episode"} <= infos[0].keys() and "final_info" not in infos[0]
        assert {"final_observation", "_final_observation", "success"} <= infos[-1].keys()
        assert {"success", "episode"} <= infos[-1]["final_info"].keys()

    def test_an_episodes_totals_are_logged_only_as_it_ends(self, env):
        simulator = adapter(env)
        steps = until_the_limit(lambda: simulator.step(idle(simulator)))
        assert simulator.take_logs()["episode_len"] == pytest.approx(len(steps))


class RslRls(AnySimulator):
    """Genesis's examples, legged_gym, and mjlab's wrapper for rsl_rl."""

    def test_it_gives_four_values_and_time_outs(self, env):
        _, rewards, dones, extras = env.step(idle(adapter(env)))
        assert rewards.shape == dones.shape == extras["time_outs"].shape == (env.num_envs,)
        assert env.episode_length_buf.max() <= env.max_episode_length
