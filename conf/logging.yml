version: 1
disable_existing_loggers: false
formatters:
  plain: {format: "%(message)s"}
handlers:
  console: {class: logging.StreamHandler, formatter: plain, stream: "ext://sys.stderr"}
loggers:
  vpt_pipeline: {level: INFO}
  kedro: {level: WARNING}                  # INFO logs every node and dataset
  kedro.pipeline.node: {level: CRITICAL}   # this logger and the next would duplicate the command's error message
  kedro.runner: {level: ERROR}
  kedro_viz: {level: ERROR}
root:
  handlers: [console]
