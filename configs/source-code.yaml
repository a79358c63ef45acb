# A small decoder from scratch, with a tokenizer trained on the code.
output: runs/code
model: {architecture: gpt2}
corpus: {files: ["src/**/*.py"], max_length: 1024}
pretrain: {}
