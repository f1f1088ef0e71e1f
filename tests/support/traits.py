"""The traits that each drafter declares, for tests of the scheduler that load no model."""

TRAITS = {
    "draft_model": {},
    "mlp_speculator": {"has_cache": False, "reads_states": True},
    "eagle3": {"reads_states": True, "tapped_layers": (0, 1, 2)},
}
