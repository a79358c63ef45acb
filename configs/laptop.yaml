# A small model from scratch, with a tokenizer trained on the corpus, on a CPU.
output: runs/laptop
model: {architecture: modernbert, layers: 4, hidden: 256}
corpus:
  files: [text/*.txt]
  max_length: 128
pretrain: {steps: 1000}
distill:
  student: {layers: 2, hidden: 128}
  steps: 500
