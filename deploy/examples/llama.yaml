# A small Llama on two workers. It trains on text from this checkout; put your own files in `data`.
#
#   lockstep run deploy/examples/llama.yaml
#
# Running it again with a larger `steps` continues from the last checkpoint, in any layout.
name: llama
seed: 1
model:
  llama:
    vocab_size: 256
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 8
    num_key_value_heads: 2
data:
  train: [{path: ../../docs/jobs.md}]
  validation: [{path: ../../proto/lockstep/v1/job.proto}]
  sequence_length: 128
parallelism: {dp: 2, zero_stage: 1}
training: {steps: 200, global_batch_size: 16, micro_batch_size: 2, evaluate_every_steps: 50}
optimizer:
  learning_rate: 2e-3
  warmup_steps: 20
  decay: cosine
  decay_steps: 200
  min_learning_rate: 2e-4
checkpoint: {directory: ../../out/examples/llama, every_steps: 50, keep: 2}
