"""Payment processors. Each module has a class `Processor`, as `handing` describes it."""
