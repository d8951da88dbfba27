import gymnasium as gym
import my_simulators
from isaaclab import app

assert app.running, "Kit must start before a task is imported."


class Task(my_simulators.Rough):
    exists = False

    def __init__(self, cfg):
        if Task.exists:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        Task.exists = True
        super().__init__(cfg.num_envs)


gym.register("Isaac-Ant-v0", Task, disable_env_checker=True)
