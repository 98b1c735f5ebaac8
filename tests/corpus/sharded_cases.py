"""The corpus of engines that keep their weights in flat buffers: FSDP1 and DeepSpeed."""

from corpus.cases import faulty, healthy

CASES = [
    healthy("parallel/flat_shards.py"),
    healthy("parallel/flat_shards.py --with original tied", ranks=3),
    healthy("parallel/flat_shards.py --with gradients-only evaluation accumulation"),
    healthy("parallel/flat_shards.py --with original evaluation ignored"),
    healthy("parallel/flat_shards.py --with bfloat16"),
    healthy("parallel/flat_shards.py --with hybrid", ranks=4),
    faulty("parallel/flat_shards.py --fault clip-by-shard", "clipped-per-rank", "gradient", 0, line="clip_grad_norm_"),
    faulty(
        "parallel/flat_shards.py --with original --fault clip-by-shard", "clipped-per-rank", "gradient", 0, always=True
    ),
    faulty("parallel/flat_shards.py --with ignored --fault ignored-not-reduced", "gradients-not-synced", "gradient", 0),
    faulty("parallel/flat_shards.py --with original --fault times-world", "gradient-scale", "gradient", 0),
    healthy("parallel/with_deepspeed.py --stage 0"),
    healthy("parallel/with_deepspeed.py --stage 1 --with global-batch"),
    healthy("parallel/with_deepspeed.py --stage 2 --with groups frozen", always=True),
    healthy("parallel/with_deepspeed.py --stage 2 --with bfloat16"),
    healthy("parallel/with_deepspeed.py --stage 3 --with groups frozen", ranks=3),
    healthy("parallel/with_deepspeed.py --stage 3 --with zero-init"),
    healthy("parallel/with_deepspeed.py --stage 2 --with accelerate"),
    healthy("parallel/with_deepspeed.py --stage 3 --with trainer"),
    faulty("parallel/with_deepspeed.py --fault divided-twice", "gradient-scale", "gradient", 0, line="engine.backward"),
    faulty("parallel/with_deepspeed.py --with global-batch --fault divided-twice", "gradient-scale", "gradient", 0),
    faulty("parallel/with_deepspeed.py --with accelerate --fault divided-twice", "gradient-scale", "gradient", 0),
    faulty("parallel/with_deepspeed.py --stage 3 --fault times-world", "gradient-scale", "gradient", 0),
    faulty("parallel/with_deepspeed.py --stage 1 --fault clipped-in-vain", "clipped-per-rank", "gradient", 0),
    faulty("parallel/with_deepspeed.py --stage 3 --fault clipped-in-vain", "clipped-per-rank", "gradient", 0),
    faulty("parallel/with_deepspeed.py --with accelerate --fault clipped-in-vain", "clipped-per-rank", "gradient", 0),
]
