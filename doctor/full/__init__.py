"""`outrider doctor --full`: all that one short run on a GPU can tell, in stages that each have a process."""
