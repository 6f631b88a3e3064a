import subprocess
import sys

from shardkv_cli.demo_load import HOT_PLANE, RADAR_KEY, radar_table
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto.admin import GetHeat
from tests.waiting import wait_until

LOAD = """
import sys, shardkv
from shardkv_cli.demo_load import keep_busy
keep_busy(shardkv.connect(sys.argv[1]))
"""


def test_it_runs_again_after_its_rising_key_is_cured(db):
    cured = db.create_table("radar", hash=RADAR_KEY, partitions=1)
    try:
        assert radar_table(db).schema == cured.schema
    finally:
        db.drop_table("radar")


def test_the_demos_traffic_has_two_hot_spots_to_find():
    with temporary_cluster() as cluster, cluster.connect() as db:
        planes = db.create_table("planes", hash="tailnum:str")
        planes.put_many({"tailnum": f"N{number}"} for number in range(500))

        def found():
            spots = {(spot.table, spot.kind): spot.key for spot in db.admin(GetHeat()).spots}
            return ("radar", "rising key") in spots and spots.get(("planes", "read row"))

        with subprocess.Popen([sys.executable, "-c", LOAD, cluster.address]) as load:
            try:
                assert wait_until(found) == [HOT_PLANE]
            finally:
                load.kill()
