"""One request type for each operation, shared by the command line, the API and the console.

A request's fields are the API's body, the command's options and the console's form. Its `run`
carries it out on the books. What a route names in its path, such as an invoice's number, is an
argument of `run`. The engine is imported only for types, so that `meterbook --help` stays quick.
"""
