# Tags entities. For question answering, use `kind: answer` and SQuAD files.
output: runs/entities
model: google-bert/bert-base-cased
task: {kind: tag, train: train.conll, validation: dev.conll, test: test.conll}
distill: {}
export: {}
