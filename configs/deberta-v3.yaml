# Adapt DeBERTa-v3 by replaced-token detection, fine-tune it, and export a smaller student.
output: runs/deberta
model: microsoft/deberta-v3-base
corpus: {files: tickets/*.csv, text: [Summary, Description]}
pretrain: {}
task: {kind: classify, train: labelled.csv, text: Summary, label: Team}
distill: {}
export: {}
