"""Payment processors. Each module has a class `Processor`, as `connectors.processor` describes."""
