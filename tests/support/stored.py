"""These commands write the files that tests/release keeps. Their paths are relative to one release's folder."""

BATCH = "run-batch -i batch/in.jsonl -o batch/out.jsonl --model model --lora-modules tuned=adapter --max-num-seqs 1"
TRAIN = (
    "train --model model --lora adapter --prompts prompts.jsonl --output training-run --max-tokens 16 --inner-size 16 "
    "--num-stages 2 --epochs 30 --learning-rate 0.02 --checkpoint-interval-s 0"
)
BENCH = "bench --model model --prompts prompts.jsonl --max-tokens 4 --rounds 1 --output bench.json"
