"""The runner: the program that executes attempts on a node or in a batch job.

It uses only the standard library of Python 3.6. The host may import only `shared` and `bootstrap`.
"""
