#!/bin/sh
# Usage: slurm.sh FOLDER COMMAND...
# Starts a one-node SLURM cluster in FOLDER and runs the command. It needs network, PID and UTS namespaces of its own.
set -eu
folder=$1
shift
export SLURM_CONF="$folder/slurm.conf"
hostname localhost
# SLURM resolves no name while loopback is the only interface. This pair leads nowhere.
ip link add name near type veth peer name far
ip address add 10.77.0.1/24 dev near
ip link set near up

mkdir "$folder/state" "$folder/spool"
mungekey --create --keyfile "$folder/munge.key"
munged --force --key-file "$folder/munge.key" --socket "$folder/munge" --pid-file "$folder/munge.pid" \
    --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"

echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$folder/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
NodeName=localhost CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
END
slurmctld
slurmd
until [ "$(sinfo --noheader --format %T)" = idle ]; do sleep 0.2; done
"$@"
