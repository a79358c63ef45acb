"""Makes a student's vectors comparable with its teacher's, so that it can query an index that the teacher built."""

from stillroom.tasks.config import ProjectionLayer, TaskConfig


def add_output_projection(config: TaskConfig, teacher_hidden_size: int) -> TaskConfig:
    """Return `config` with a Dense layer to the vector size for `teacher_hidden_size`, unless it has one."""
    layers = config.embedding.layers
    if any(layer.type == "Dense" for layer in layers):
        return config
    projection = ProjectionLayer(type="Dense", out_features=teacher_hidden_size * len(config.pooling_modes))
    return config.model_copy(
        update={"embedding": config.embedding.model_copy(update={"layers": [projection, *layers]})}
    )
