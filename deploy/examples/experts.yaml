# A Llama whose MLPs are mixtures of four experts, two on each of two workers.
name: experts
model:
  llama:
    vocab_size: 256
    hidden_size: 128
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    num_local_experts: 4
    num_experts_per_tok: 2
data:
  train: [{path: ../../docs/jobs.md}]
parallelism: {dp: 2, ep: 2}
training: {steps: 50, micro_batch_size: 4}
optimizer: {learning_rate: 2e-3, warmup_steps: 5}
