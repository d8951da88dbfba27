"""TensorBoard's event files, in the run's `tensorboard/` folder."""

import subprocess
import time
from pathlib import Path

from app.tracking.base import Row, Tracker


class TensorBoard(Tracker):
    def __init__(self, folder: Path, start: int) -> None:
        from tensorboard.compat.proto import event_pb2  # an extra
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)
        # TensorBoard then drops what an earlier process logged past this step.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(step=start + 1, session_log=restart))

    def log(self, row: Row) -> None:
        event = self._event(wall_time=time.time(), step=int(row["timesteps"]))
        for name, value in row.items():
            if name != "timesteps":
                event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)

    def video(self, timesteps: int, path: Path) -> None:
        """TensorBoard plays only GIFs, so it gets a small one of the first seconds."""
        from imageio_ffmpeg import get_ffmpeg_exe

        command = [get_ffmpeg_exe(), "-nostdin", "-t", "20", "-i", str(path)]
        command += ["-vf", "fps=10,scale=320:-2", "-f", "gif", "-"]
        gif = subprocess.run(command, check=True, capture_output=True).stdout
        event = self._event(wall_time=time.time(), step=timesteps)
        event.summary.value.add(tag="eval/video").image.encoded_image_string = gif
        self._writer.add_event(event)

    def close(self, failed: bool) -> None:
        self._writer.close()
