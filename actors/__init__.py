"""Thin Ray actors around the step loop and the runners.

Whoever holds an actor's handle imports its module, the scheduler too. So the workers import torch only when they run.
"""
