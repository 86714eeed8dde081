"""`/v1/embeddings`."""

import base64

from fusedops.engine.request_builder import RequestBuilder
from fusedops.serving.bodies import EmbeddingBody
from fusedops.serving.calls import Call, Json


class EmbeddingCall(Call):
    def __init__(self, body: EmbeddingBody, builder: RequestBuilder, model: str) -> None:
        builder.origin.pooling.require_last_token()
        if (body.dimensions or 0) > (hidden := builder.origin.config.architecture.hidden):
            raise ValueError(f"dimensions must be at most the model's {hidden}, got {body.dimensions}")
        super().__init__([builder.embedding(text) for text in body.texts])
        self._dimensions, self._is_list, self._model = body.dimensions or hidden, body.encoding_format == "float", model

    def unsent_size(self) -> int:
        return len(self.requests) * self._dimensions

    def response(self) -> Json:
        data = []
        for index, request in enumerate(self.requests):
            vector = request.embedding(self._dimensions)
            encoded = vector.tolist() if self._is_list else base64.b64encode(vector.astype("<f4").tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": encoded})
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return {"object": "list", "data": data, "model": self._model, "usage": usage}
