"""Recognise envs and schedules of the user's that have no way to the model.

They need no guard at each step, and no gradients or distributions shown. The test is the strict one
that callbacks get: it follows all the code and objects that they can ever reach.
"""

from collections.abc import Iterable

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

from .data_readers import HARMLESS, WAYS_OUT, MayReachModel, Walk

_OF_ENVS = (
    *("ale_py", "gymnasium", "mujoco"),
    *("stable_baselines3.common.atari_wrappers", "stable_baselines3.common.monitor"),
)
# These import and run code that is named only in text.
_MAKING = {"load_env_creator", "make", "make_vec"}
# In an env these are names like any other.
_OF_CALLBACKS_ALONE = {"model", "parent", "training_env"}


def envs_in(vec_env: object) -> list[object]:
    """List the Gymnasium envs that a `VecEnv` steps in this process, if it is one of SB3's."""
    while isinstance(vec_env, VecEnvWrapper):
        vec_env = vec_env.venv
    return list(vec_env.envs) if type(vec_env) is DummyVecEnv else []


def are_sealed(things: Iterable[object]) -> bool:
    """Say whether these cannot get at the model, as long as no other code gives it to them."""
    walk = Walk((*HARMLESS, *_OF_ENVS), (WAYS_OUT | _MAKING) - _OF_CALLBACKS_ALONE)
    walk.add_objects(things)
    try:
        walk.finish()
    except MayReachModel:
        return False
    return True
