"""The JSON Schema of a config, for editors.

`python -m export_pipeline.config.schema` rewrites `config.schema.json`, which ships beside it.
"""

import json
from pathlib import Path
from typing import Any

from export_pipeline.config.settings import Settings
from export_pipeline.config.values import PRECISION_SPELLINGS

SCHEMA_FILE = Path(__file__).with_name("config.schema.json")


def config_schema() -> dict[str, Any]:
    """The schema, as worked out from the settings."""
    export = Settings.model_json_schema(by_alias=True)
    definitions = export.pop("$defs")
    # `defaults` may give any key, so no single section must have one.
    del export["required"]
    keys = export["properties"]
    keys["precision"]["anyOf"].append({"enum": list(PRECISION_SPELLINGS)})
    keys["signatures"]["anyOf"].append({"type": "array", "items": {"type": "string"}})
    reference = {"$ref": "#/$defs/Export"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "export-pipeline config",
        "type": "object",
        "required": ["output", "exports"],
        "properties": {
            "$schema": {"type": "string"},
            "output": {
                "type": "string",
                "description": "The folder, gs:// or s3:// location to publish to.",
            },
            "served_from": {
                "type": "string",
                "description": "Where the server finds the output folder, for models.config.",
            },
            "defaults": reference | {"description": "Keys for every export that lacks them."},
            "exports": {"type": "array", "minItems": 1, "items": reference},
        },
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
        "additionalProperties": False,
        "$defs": {"Export": export, **definitions},
    }


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(config_schema(), indent=2) + "\n", encoding="utf-8")
