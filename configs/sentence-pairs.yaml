# Continues BERT on both of its objectives. `pairs: order` predicts the order of the halves instead.
output: runs/pairs
model: google-bert/bert-base-uncased
corpus: {files: [papers/*.txt], max_length: 256}
pretrain: {pairs: next}
