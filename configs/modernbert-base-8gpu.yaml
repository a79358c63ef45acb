# ModernBERT-base's dimensions, tokenizer, mask rate and learning rate, from scratch on 8 GPUs.
output: s3://my-bucket/runs/modernbert-base
model:
  architecture: modernbert
  layers: 22
  hidden: 768
  heads: 12
  intermediate: 1152
  tokenizer: answerdotai/ModernBERT-base
corpus:
  files: [s3://my-bucket/text/*.parquet]
  max_length: 1024
pretrain:
  tokens: 2.0e+10
  batch_tokens: 524288
  learning_rate: 8.0e-4
  mask_rate: 0.3
compute: {workers: 8, device: cuda}
