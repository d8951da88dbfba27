"""TensorBoard's event files. They go through torch's writer, which SB3 hands to callbacks."""

import subprocess
from pathlib import Path
from typing import Any

from .tracker import Clip, Ending, Histogram, Hyperparameters, Media, Picture, Row, Tracker


class TensorBoard(Tracker):
    """Writes TensorBoard event files into `folder`, continuing from timestep `start`."""

    format = "tensorboard"
    shows_media = True

    def __init__(self, folder: Path, start: int) -> None:
        from torch.utils import tensorboard  # an extra

        self._torch: Any = tensorboard
        # TensorBoard then drops what an earlier process logged past `start`.
        self.writer = self._torch.SummaryWriter(str(folder), purge_step=start + 1, flush_secs=10)

    def log(self, row: Row) -> None:
        summary = self._torch.summary.Summary()
        for name, value in row.items():
            if name != "timesteps":
                summary.value.add(tag=name, simple_value=value)
        self._add(summary, int(row["timesteps"]))

    def show(self, timesteps: int, name: str, media: Media) -> None:
        match media:
            case str():
                self.writer.add_text(name, media, timesteps)
            case Histogram(values):
                self.writer.add_histogram(name, values, timesteps)
            case Picture(pixels):
                self.writer.add_image(name, pixels, timesteps, dataformats="HWC")
            case Clip(gif):  # `add_video` would need an old release of moviepy
                summary = self._torch.summary.Summary()
                summary.value.add(tag=name).image.encoded_image_string = gif
                self._add(summary, timesteps)
            case Hyperparameters(values, metrics):  # `add_hparams` would start another run
                for summary in self._torch.summary.hparams(values, dict.fromkeys(metrics, 0)):
                    self._add(summary, timesteps)

    def video(self, timesteps: int, path: Path) -> None:
        """Show the video's first seconds as a small GIF, since TensorBoard plays nothing else."""
        from imageio_ffmpeg import get_ffmpeg_exe

        command = [get_ffmpeg_exe(), "-nostdin", "-t", "20", "-i", str(path)]
        command += ["-vf", "fps=10,scale=320:-2", "-f", "gif", "-"]
        gif = subprocess.run(command, check=True, capture_output=True).stdout
        self.show(timesteps, "eval/video", Clip(gif))

    def close(self, ending: Ending) -> None:
        self.writer.close()

    def _add(self, summary: Any, timesteps: int) -> None:
        # Unlike the attribute, this opens a file again if a callback has closed the writer.
        self.writer._get_file_writer().add_summary(summary, timesteps)
