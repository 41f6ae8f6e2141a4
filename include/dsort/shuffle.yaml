# Shuffle ten shards, each of one class of digits, into four that mix the classes.
# The keys are dSort's own; docs/dsort.md lists them.
description: Shuffle the digits
input_bck:
  name: digits
  provider: ais
input_format:
  template: shard-{00..09}.tar
# A task's output_to replaces this bucket, and puts its folder before output_format.
output_bck:
  name: digits-shuffled
  provider: ais
# With no output_shard_size, the records are spread evenly over these names.
output_format: shuffled-{00..03}.tar
algorithm:
  kind: shuffle
  seed: 42
