import io
import logging

from stillroom.common.logs import create_console, log_stage, log_to_console

logger = logging.getLogger("stillroom.example")


def test_console_prefixes_stage_and_prints_markup_as_text():
    output = io.StringIO()
    with log_to_console(create_console(output)):
        with log_stage("corpus"):
            logger.info("[bold]100%[/bold]")
            logger.info("explicit", extra={"stage": "task"})
        logger.info("unprefixed")
    assert output.getvalue().splitlines() == ["corpus: [bold]100%[/bold]", "task: explicit", "unprefixed"]


def test_nested_consoles_print_once_and_restore_logging_configuration():
    def get_configuration():
        loggers = (logging.root, logging.getLogger("stillroom"))
        return [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers]

    configuration, outer_output, inner_output = get_configuration(), io.StringIO(), io.StringIO()
    with log_to_console(create_console(outer_output)):
        with log_to_console(create_console(inner_output)):
            logger.info("inner")
            assert get_configuration()[0] == configuration[0]
        logger.info("outer")
    assert (outer_output.getvalue(), inner_output.getvalue()) == ("outer\n", "inner\n")
    assert get_configuration() == configuration
