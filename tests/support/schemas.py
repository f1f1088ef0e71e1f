"""Ten requests for JSON, each with its schema. No string has a length limit, so the model itself must end it."""

TOPICS = ["Norway", "Peru"]
_TEXT = {"type": "string"}
_COUNT = {"type": "integer"}
_FLAG = {"type": "boolean"}


def _record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SCHEMAS = {
    "Give the capital and population of {}.": _record(capital=_TEXT, population=_COUNT),
    "Classify the sentiment: I loved my week in {}.": _record(
        sentiment={"enum": ["positive", "negative", "neutral"]},
        confidence={"type": "number", "minimum": 0, "maximum": 1},
    ),
    "List three cities in {}.": {"type": "array", "items": _TEXT, "minItems": 1, "maxItems": 5},
    "Invent a person who lives in {}.": _record(name=_TEXT, age=_COUNT, address=_record(city=_TEXT, country=_TEXT)),
    "Give the two-letter code and the dialling code of {}.": _record(
        code={"type": "string", "pattern": "^[A-Z]{2}$"}, dialling={"type": "string", "pattern": r"^\+[0-9]{1,3}$"}
    ),
    "Name a holiday in {}, with its date in 2025.": _record(holiday=_TEXT, date={"type": "string", "format": "date"}),
    "Does {} have a coast? Name the sea, if any.": _record(has_coast=_FLAG, sea={"anyOf": [_TEXT, {"type": "null"}]}),
    "Name two mountains in {}, with their heights.": {
        **_record(mountains={"type": "array", "items": {"$ref": "#/$defs/peak"}, "maxItems": 3}),
        "$defs": {"peak": _record(name=_TEXT, metres=_COUNT)},
    },
    "Book a flight to {} for two.": {
        "anyOf": [
            _record(action={"const": "book"}, destination=_TEXT, seats={"type": "integer", "minimum": 1, "maximum": 9}),
            _record(action={"const": "refuse"}, reason=_TEXT),
        ]
    },
    "Name a dish from {}.": {
        "type": "object",
        "properties": {"dish": _TEXT, "is_vegetarian": _FLAG, "main_ingredient": _TEXT},
        "required": ["dish"],
    },
}
