# A byte-level Reformer with one book per sequence. Add `causal: true` to the model to generate text.
output: runs/books
model: {architecture: reformer, layers: 6, hidden: 256}
corpus: {files: [books/*.txt], document: file, max_length: 1048576}
vocabulary: {kind: bytes}
pretrain: {steps: 1000, batch_tokens: 1048576}
