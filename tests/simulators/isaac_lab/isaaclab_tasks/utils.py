import types


def parse_env_cfg(task, device, num_envs):
    return types.SimpleNamespace(num_envs=num_envs)
