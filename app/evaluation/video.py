"""Write frames to an MP4 file as they come."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from app.errors import BerthError, RequestError, describe
from app.vecenv.pooled import PooledVecEnv

_REMEDY = "Its render() must return an image under render_mode='rgb_array'."


def frame(envs: PooledVecEnv) -> NDArray[np.uint8]:
    """Env 0's."""
    try:
        [image] = envs.env_method("render", indices=0)
    except BerthError:
        raise
    except Exception as error:
        raise RequestError(f"The env cannot be filmed ({describe(error)}). {_REMEDY}") from None
    if np.ndim(image) != 3 or np.shape(image)[2] != 3:
        raise RequestError(f"The env cannot be filmed: it renders no RGB image. {_REMEDY}")
    return np.ascontiguousarray(image, np.uint8)


@contextlib.contextmanager
def filming(envs: PooledVecEnv, path: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that adds the present frame. The file is named once it is whole."""
    import imageio_ffmpeg  # an extra

    height, width, _ = frame(envs).shape
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    writer = imageio_ffmpeg.write_frames(
        str(partial),
        (width, height),
        fps=envs.metadata.get("render_fps") or 30,
        macro_block_size=2,  # H.264 needs even sizes
        ffmpeg_log_level="error",
        output_params=["-f", "mp4", "-movflags", "+faststart", "-threads", "1"],
    )
    try:
        with contextlib.closing(writer):
            writer.send(None)
            yield lambda: writer.send(frame(envs))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
