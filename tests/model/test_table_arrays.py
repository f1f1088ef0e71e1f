"""The block tables that a runner keeps from step to step."""

import random

import numpy as np

from outrider.model.table_arrays import TableArrays


def test_the_rows_hold_each_steps_tables_however_those_change():
    """Sequences come and go, one may have two rows, and a table may change anywhere."""
    rng = random.Random(0)
    arrays = TableArrays()
    tables = {}

    def changed(sequence_id):
        old = tables.get(sequence_id, ())
        kept = old[: rng.choice([len(old), len(old), max(0, len(old) - 2), rng.randint(0, len(old))])]
        tables[sequence_id] = (kept + tuple(rng.choices(range(1, 4), k=rng.choice([0, 1, 30]))))[:64]
        return tables[sequence_id]

    for _ in range(500):
        sequence_ids = rng.choices(range(16), k=rng.randint(1, 3))
        given = [changed(sequence_id) for sequence_id in sequence_ids]
        rows = np.zeros((len(given), 64), np.int64)
        arrays.fill(rows, sequence_ids, given)
        assert rows.tolist() == [[*table, *[0] * (64 - len(table))] for table in given]
    assert len(arrays._seen) == 12
