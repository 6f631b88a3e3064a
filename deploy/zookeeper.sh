#!/bin/sh
# Runs the member of zoo.cfg's ensemble whose number is given.
set -eu
echo "${1:?give the number of this member}" >/data/myid

classpath=$(printf '/usr/share/java/%s.jar:' zookeeper zookeeper-jute slf4j-api slf4j-simple \
  metrics-core snappy-java commons-io commons-cli)

# Containers come back with new addresses, so Java must not remember what names resolved to.
exec java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:+ExitOnOutOfMemoryError \
  -Dsun.net.inetaddr.ttl=0 -Dsun.net.inetaddr.negative.ttl=0 \
  -Dzookeeper.jmx.log4j.disable=true \
  -Dorg.slf4j.simpleLogger.log.org.apache.zookeeper.server.NIOServerCnxn=warn \
  -cp "${classpath%:}" org.apache.zookeeper.server.quorum.QuorumPeerMain /opt/zookeeper/zoo.cfg
