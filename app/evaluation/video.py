"""Film an env."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..envs.vecenv import PooledVecEnv
from ..errors import BerthError, RequestError, describe
from ..stored.replacing import MARK

_REMEDY = "Its render() must return an image under render_mode='rgb_array'."

Writer = Generator[None, NDArray[np.uint8] | None, None]


def render_frame(envs: PooledVecEnv) -> NDArray[np.uint8]:
    """Render env 0 as an RGB image."""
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
def recording_video(envs: PooledVecEnv, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that adds env 0's frame to a video, which appears at `path` when done."""
    partial = path.with_name(f".{path.name}.partial")
    writer: Writer | None = None

    def add_frame() -> None:
        nonlocal writer
        frame = render_frame(envs)
        if writer is None:
            fps: Any = envs.metadata.get("render_fps")
            writer = _start_writer(partial, frame, fps or 30)
            opened.callback(writer.close)
        writer.send(frame)

    try:
        with contextlib.ExitStack() as opened:
            yield add_frame
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _start_writer(path: Path, frame: NDArray[np.uint8], fps: float) -> Writer:
    import imageio_ffmpeg  # an optional dependency

    height, width, _ = frame.shape
    path.parent.mkdir(exist_ok=True)
    marked = "-metadata", f"comment={MARK}"
    writer: Writer = imageio_ffmpeg.write_frames(
        str(path),
        (width, height),
        fps=fps,
        macro_block_size=2,  # H.264 needs even sizes
        ffmpeg_log_level="error",
        output_params=["-f", "mp4", "-movflags", "+faststart", "-threads", "1", *marked],
    )
    writer.send(None)
    return writer
