BIN := .venv/bin

.PHONY: proto
proto:
	PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --mypy_out=quiet:proto \
		--grpc_python_out=proto --mypy_grpc_out=quiet:proto proto/shardkv_proto/v1/*.proto
