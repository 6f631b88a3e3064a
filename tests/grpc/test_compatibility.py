"""Stubs that were generated from 0.1.0 go on working."""

from importlib.resources import files
from pathlib import Path

from google.protobuf.any_pb2 import Any
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from shardkv_proto.v1 import kv_pb2 as kv


def parts(file):
    """Each field and method, with its number, types and label."""
    fields = [(message, each) for message in file.message_type for each in message.field]
    methods = [(service, each) for service in file.service for each in service.method]
    for _, each in fields:
        each.ClearField("json_name")  # It follows from the name.
    return {(file.package, whole.name, str(each)) for whole, each in fields + methods}


def test_every_field_and_method_of_the_first_release_is_as_it_was(tmp_path):
    includes = [f"-I{Path(__file__).parent}", f"-I{files('grpc_tools') / '_proto'}"]
    assert protoc.main(["protoc", *includes, f"-o{tmp_path}/set", "kv-0.1.0.proto"]) == 0
    (first,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    kv.DESCRIPTOR.CopyToProto(present := FileDescriptorProto())
    assert parts(first) < parts(present)


def test_a_detail_of_a_status_is_a_standard_any():
    (packed := Any()).Pack(failure := kv.Failure(message="why"))
    detail = kv.StatusDetails.Detail.FromString(packed.SerializeToString())
    assert detail.failure == failure
