# Adapts BERT to all tickets, fine-tunes it to predict the queue of the labelled ones, and exports a bundle.
output: runs/router
model: google-bert/bert-base-uncased
corpus: {files: tickets/*.csv, text: [Summary, Description]}
pretrain: {}
task: {kind: classify, train: labelled.csv, text: [Summary, Description], label: Queue}
distill: {}
export: {}
report: {baselines: true, precision: 0.95}
