# Continues pretraining ModernBERT with elastic training on 8 to 32 spot GPUs.
output: s3://my-bucket/runs/papers
model: answerdotai/ModernBERT-base
corpus:
  files: [s3://my-bucket/papers/*.parquet]
  max_length: 1024
  replay: s3://my-bucket/general/*.parquet
pretrain: {tokens: 5.0e+9, batch_tokens: 524288}
distill:
  student: {layers: 7, hidden: 384}
  tokens: 5.0e+9
  batch_tokens: 524288
compute: {workers: [8, 32], device: cuda}
wandb: {project: papers, log_models: true}
