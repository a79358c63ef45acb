"""The Flask and LitServe peers of `stillroom serve`. The environment variable MODEL names the classifier.

gunicorn -w 2 'benchmarks.serving_peers:create_flask_app()'
python -m benchmarks.serving_peers PORT WORKERS BATCH
"""

import os
import sys


def create_flask_app():
    """Return a Flask app that serves a transformers pipeline."""
    import flask
    from transformers import pipeline

    app, classify = flask.Flask(__name__), pipeline("text-classification", os.environ["MODEL"], top_k=None)
    app.post("/predict")(lambda: classify(flask.request.json["inputs"], truncation=True)[0])
    return app


if __name__ in ("__main__", "__mp_main__"):
    import litserve

    class Classifier(litserve.LitAPI):
        """Calls the model directly, which is faster than a pipeline."""

        def setup(self, device):
            import transformers

            self.tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["MODEL"])
            self.model = transformers.AutoModelForSequenceClassification.from_pretrained(os.environ["MODEL"])
            self.model.requires_grad_(False)

        def decode_request(self, request):
            return request["inputs"]

        def predict(self, texts):
            inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            return self.model(**inputs).logits.softmax(-1).tolist()

        def encode_response(self, scores):
            id2label = self.model.config.id2label
            labels = [{"label": id2label[index], "score": score} for index, score in enumerate(scores)]
            return sorted(labels, key=lambda label: label["score"], reverse=True)


if __name__ == "__main__":
    port, worker_count, batch_size = map(int, sys.argv[1:])
    api = Classifier(max_batch_size=batch_size, batch_timeout=0.002)
    litserve.LitServer(api, accelerator="cpu", workers_per_device=worker_count).run(
        host="127.0.0.1", port=port, log_level="error", generate_client_file=False, num_api_servers=1
    )
