"""Holds an answer to a JSON schema, a regex, a list of choices or a function's parameters, and checks that it held."""
