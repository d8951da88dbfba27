def get_cfgs():
    return {"episode_steps": 40, "force": 6.0}, {"nearness": 1.0}
