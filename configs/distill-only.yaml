# With no `pretrain`, the unchanged model is the teacher. This student is a smaller Hub model with the same vocabulary.
output: runs/student
model: google-bert/bert-base-uncased
corpus: {files: [papers/*.jsonl], text: abstract}
distill:
  student: distilbert/distilbert-base-uncased
  losses: {relations: 1}
