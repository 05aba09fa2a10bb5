"""Generates the OpenAPI document of the HTTP routes and the topics' JSON Schemas from the message types."""

from importlib.metadata import version
from typing import Any

import msgspec

from ...batch.experiments.report import REPORT_PARAMETERS
from ...streams.config import Settings
from ...streams.schema.event import EventMessage
from ...streams.schema.messages import (
    DEFAULT_PAGE_SIZE,
    DEFAULT_RESULT_COUNT,
    MAX_RESULT_COUNT,
    Accepted,
    FinishRequest,
    Forgotten,
    ItemMessage,
    ItemPage,
    RejectedMessage,
    RestoreRequest,
    ResultMessage,
    Similar,
    StoredItem,
    StoredVisitor,
    make_single_or_array_type,
)
from ...streams.schema.requests import RequestParser


def get_topic_message_types(settings: Settings) -> dict[str, Any]:
    return {
        "events": make_single_or_array_type(EventMessage),
        "items": make_single_or_array_type(ItemMessage),
        "requests": RequestParser(settings).message_type,
        "results": ResultMessage,
        "rejected": RejectedMessage,
    }


def build_json_schema(message_type: Any) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(message_type)}


def build_openapi_document(message_types: dict[str, Any]) -> dict[str, Any]:
    types = {**message_types, "accepted": Accepted, "similar": Similar, "object": dict[str, Any]}
    types |= {"visitor": StoredVisitor, "item": StoredItem, "page": ItemPage, "forgotten": Forgotten}
    types |= {"finish": FinishRequest, "restore": RestoreRequest}
    schemas, components = msgspec.json.schema_components(types.values(), ref_template="#/components/schemas/{name}")
    schemas_by_name = dict(zip(types, schemas, strict=True))
    schemas_by_name["item"] = {"oneOf": [schemas_by_name["item"], schemas_by_name["page"]]}
    content = {name: {"application/json": {"schema": schema}} for name, schema in schemas_by_name.items()}

    def build_operation(
        summary: str, response_type: str, request_type: str | None = None, status_code: int = 200, **query: Any
    ) -> dict[str, Any]:
        operation: dict[str, Any] = {
            "summary": summary,
            "parameters": [
                {
                    "name": name,
                    "in": "query",
                    "required": name == "scenario" or (name == "item_id" and response_type == "similar"),
                    "schema": schema,
                }
                for name, schema in query.items()
            ],
            "responses": {
                str(status_code): {"description": "Done.", "content": content[response_type]},
                "default": {"description": "`error` says what went wrong.", "content": content["object"]},
            },
        }
        return operation | (
            {"requestBody": {"required": True, "content": content[request_type]}} if request_type else {}
        )

    string_schema = {"type": "string"}
    count_schema = {"type": "integer", "minimum": 1, "maximum": MAX_RESULT_COUNT, "default": DEFAULT_RESULT_COUNT}
    report_parameters: dict[str, Any] = dict.fromkeys(REPORT_PARAMETERS, string_schema)
    name_parameter = {"name": "name", "in": "path", "required": True, "schema": string_schema}
    if_match_parameter = {"name": "If-Match", "in": "header", "schema": string_schema}
    string_array_schema = {"type": "array", "items": string_schema}
    return {
        "openapi": "3.1.0",
        "info": {"title": "swingstream", "version": version("swingstream")},
        "paths": {
            "/v1/events": {"post": build_operation("Send events", "accepted", "events", 202)},
            "/v1/items": {
                "post": build_operation("Update the catalogue", "accepted", "items", 202),
                "get": build_operation(
                    "Get what is stored about an item or, without item_id, a page of the catalogue",
                    "item",
                    **dict.fromkeys(("item_id", "filter", "cursor"), string_schema),
                    n=count_schema | {"default": DEFAULT_PAGE_SIZE},
                ),
            },
            "/v1/recommend": {"post": build_operation("Get a ranked list", "results", "requests")},
            "/v1/similar": {
                "get": build_operation(
                    "Get an item's Swing neighbours", "similar", item_id=string_schema, n=count_schema
                )
            },
            "/v1/users": {
                "get": build_operation(
                    "Get a user's or a session's stored events",
                    "visitor",
                    user_id=string_schema,
                    session_id=string_schema,
                ),
                "delete": build_operation(
                    "Forget users and sessions",
                    "forgotten",
                    user_id=string_array_schema,
                    session_id=string_array_schema,
                ),
            },
            "/v1/scenarios": {"get": build_operation("Get every scenario", "object")},
            "/v1/scenarios/{name}": {
                "parameters": [name_parameter, if_match_parameter],
                "get": build_operation("Get a scenario", "object"),
                "put": build_operation(
                    "Store a scenario or, with `check`, only check it", "object", "object", check=string_schema
                ),
                "delete": build_operation("Delete a scenario", "object"),
            },
            "/v1/scenarios/{name}/revisions": {
                "parameters": [name_parameter],
                "get": build_operation("List a scenario's revisions, newest first", "object"),
            },
            "/v1/scenarios/{name}/restore": {
                "parameters": [name_parameter, if_match_parameter],
                "post": build_operation("Save an earlier revision again", "object", "restore"),
            },
            "/v1/scenarios/{name}/experiments": {
                "parameters": [name_parameter],
                "get": build_operation("List a scenario's experiments, newest first", "object"),
            },
            "/v1/scenarios/{name}/finish": {
                "parameters": [name_parameter, if_match_parameter],
                "post": build_operation("End the experiment, and keep one arm", "object", "finish"),
            },
            "/v1/report": {"get": build_operation("Report on an experiment", "object", **report_parameters)},
            "/v1/status": {"get": build_operation("Get health, lag, roles, models and click-through", "object")},
            "/healthz": {
                "get": build_operation("200 if the whole system works, else 503", "object") | {"security": []}
            },
        },
        "security": [{"key": []}, {}],
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
