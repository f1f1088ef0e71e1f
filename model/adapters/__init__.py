"""LoRA adapters, from the folder that PEFT saved to the slots on the target's devices."""
