# Warnings from other libraries. The package's own logger has its own handler.
version: 1
formatters:
  plain:
    format: "[%(levelname)s] [%(name)s] %(message)s"
handlers:
  console:
    class: logging.StreamHandler
    formatter: plain
root:
  level: WARNING
  handlers: [console]
disable_existing_loggers: false
