#!/bin/sh
# Runs the member of zoo.cfg's ensemble whose number is given. If ZOOKEEPER_TLS names a folder with
# identity.pem and ca.pem, clients and the other members reach it only by TLS.
set -eu
echo "${1:?give the number of this member}" >/data/myid

classpath=$(printf '/usr/share/java/%s.jar:' zookeeper zookeeper-jute slf4j-api slf4j-simple \
  metrics-core snappy-java commons-io commons-cli netty-buffer netty-codec netty-common \
  netty-handler netty-resolver netty-transport jctools-core)

config=/tmp/zoo.cfg
cat /opt/zookeeper/zoo.cfg >$config
if [ -n "${ZOOKEEPER_TLS:-}" ]; then
  # The plain port stays for the health check, inside the container. Members share a certificate
  # from an authority that signed no other, so its name adds nothing between them.
  cat >>$config <<END
clientPortAddress=127.0.0.1
secureClientPort=2281
serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory
ssl.keyStore.location=$ZOOKEEPER_TLS/identity.pem
ssl.trustStore.location=$ZOOKEEPER_TLS/ca.pem
ssl.clientAuth=none
sslQuorum=true
ssl.quorum.keyStore.location=$ZOOKEEPER_TLS/identity.pem
ssl.quorum.trustStore.location=$ZOOKEEPER_TLS/ca.pem
ssl.quorum.hostnameVerification=false
END
fi

# Containers come back with new addresses, so Java must not remember what names resolved to.
exec java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:+ExitOnOutOfMemoryError \
  -Dsun.net.inetaddr.ttl=0 -Dsun.net.inetaddr.negative.ttl=0 \
  -Dzookeeper.jmx.log4j.disable=true \
  -Dorg.slf4j.simpleLogger.log.org.apache.zookeeper.server.NIOServerCnxn=warn \
  -Dorg.slf4j.simpleLogger.log.org.apache.zookeeper.server.NettyServerCnxn=warn \
  -cp "${classpath%:}" org.apache.zookeeper.server.quorum.QuorumPeerMain $config
