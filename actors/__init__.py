"""Thin Ray actors around the step loop and the runners.

Any process that holds an actor's handle imports the actor's module, and the scheduler must not import torch. So the
workers import torch and model/ inside their methods.
"""
