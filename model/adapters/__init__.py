"""From the folder that PEFT saved to the target's device slots."""
