# Pretrains an encoder from scratch on 6-mers, then fine-tunes a sequence classifier.
output: runs/dna
model: {architecture: modernbert}
corpus: {files: [genomes/*.fasta]}
vocabulary: {kind: kmer, k: 6}
pretrain: {}
task: {kind: classify, train: promoters.csv, text: sequence, label: is_promoter}
distill: {}
export: {}
