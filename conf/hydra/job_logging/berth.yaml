# The run's log file. The terminal has its own handler, which gets along with the progress bar.
version: 1
disable_existing_loggers: false
formatters:
  timed:
    format: "%(asctime)s %(levelname)s %(message)s"
handlers:
  file:
    class: logging.FileHandler
    formatter: timed
    encoding: utf-8
    filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
root:
  level: INFO
  handlers: [file]
