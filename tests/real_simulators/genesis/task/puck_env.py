"""A task on Genesis, in the layout of its examples: push a puck over the floor to the origin."""

import genesis as gs
import torch
from tensordict import TensorDict


class PuckEnv:
    num_actions = 2

    def __init__(self, num_envs, env_cfg, reward_cfg, show_viewer=False):
        self.num_envs = num_envs
        self.device = gs.device
        self.max_episode_length = env_cfg["episode_steps"]
        self.force = env_cfg["force"]
        self.weight = reward_cfg["nearness"]
        self.scene = gs.Scene(sim_options=gs.options.SimOptions(dt=0.04), show_viewer=show_viewer)
        self.scene.add_entity(gs.morphs.Plane(), material=gs.materials.Rigid(friction=0.1))
        shape = gs.morphs.Box(size=(0.2, 0.2, 0.05), pos=(0, 0, 0.025))
        self.puck = self.scene.add_entity(shape, material=gs.materials.Rigid(friction=0.1))
        self.scene.build(n_envs=num_envs)
        self.mass = float(torch.as_tensor(self.puck.get_mass()).mean())
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=self.device)
        self.extras = {}

    def get_observations(self):
        seen = torch.cat([self.puck.get_pos()[:, :2], self.puck.get_vel()[:, :2]], 1)
        return TensorDict({"policy": seen}, batch_size=[self.num_envs])

    def reset(self):
        self.restart(torch.arange(self.num_envs, device=self.device))
        return self.get_observations()

    def restart(self, rows):
        poses = torch.zeros(len(rows), 7, device=self.device)
        poses[:, :2] = 2 * torch.rand(len(rows), 2, device=self.device) - 1
        poses[:, 2] = 0.025
        poses[:, 3] = 1
        self.puck.set_qpos(poses, envs_idx=rows, zero_velocity=True)
        self.episode_length_buf[rows] = 0

    def step(self, actions):
        self.puck.control_dofs_force(self.force * self.mass * actions.clamp(-1, 1), [0, 1])
        self.scene.step()
        self.episode_length_buf += 1
        distance = self.puck.get_pos()[:, :2].norm(dim=1)
        dones = self.episode_length_buf >= self.max_episode_length
        self.extras["time_outs"] = dones.float()
        if dones.any():
            self.extras["episode"] = {"distance": distance[dones].mean()}
            self.restart(dones.nonzero().flatten())
        return self.get_observations(), self.weight * (-2 * distance).exp(), dones, self.extras
