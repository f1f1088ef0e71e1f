"""Request state and the step loop. Nothing here holds a tensor or imports Ray."""
