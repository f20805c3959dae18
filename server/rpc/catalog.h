// The unary calls that describe the server and its models, or load and unload them.
#pragma once

#include "cuboid/v1/cuboid.pb.h"
#include "inference/grpc_service.pb.h"
#include "server/rpc/backend.h"

namespace cuboid::server::catalog {

// Logs how the loading of one version went.
void LogLoaded(const IndexEntry& entry);

v1::ListModelsResponse ListModels(Backend& backend, const v1::ListModelsRequest& request);

inference::ServerLiveResponse ServerLive(Backend& backend,
                                         const inference::ServerLiveRequest& request);
inference::ServerReadyResponse ServerReady(Backend& backend,
                                           const inference::ServerReadyRequest& request);
inference::ModelReadyResponse ModelReady(Backend& backend,
                                         const inference::ModelReadyRequest& request);
inference::ServerMetadataResponse ServerMetadata(Backend& backend,
                                                 const inference::ServerMetadataRequest& request);
inference::ModelMetadataResponse ModelMetadata(Backend& backend,
                                               const inference::ModelMetadataRequest& request);
inference::ModelConfigResponse ModelConfig(Backend& backend,
                                           const inference::ModelConfigRequest& request);
inference::ModelStatisticsResponse ModelStatistics(
    Backend& backend, const inference::ModelStatisticsRequest& request);
inference::RepositoryIndexResponse RepositoryIndex(
    Backend& backend, const inference::RepositoryIndexRequest& request);
inference::RepositoryModelLoadResponse RepositoryModelLoad(
    Backend& backend, const inference::RepositoryModelLoadRequest& request);
inference::RepositoryModelUnloadResponse RepositoryModelUnload(
    Backend& backend, const inference::RepositoryModelUnloadRequest& request);

}  // namespace cuboid::server::catalog
